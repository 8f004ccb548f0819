from kvwatch.agent.canary_schedule import CanarySchedule
from kvwatch.agent.config import Config
from kvwatch.agent.lookout import Lookout
from tests.unit.agent.node import latched, stored
from tests.unit.samples import MODEL
from tests.unit.servers import ROUTER, Deployment


def rounds_in_an_hour(clock, deployment, **canary):
    found = []
    config = Config(router=ROUTER, canary=canary)
    client = deployment.client()
    lookout = Lookout(config, client, clock)
    schedule = CanarySchedule(config, None, client, lookout, found.append, lambda _: False, clock)
    lookout.step()
    for _ in range(360):
        schedule.step()
        clock.now += 10
    assert found == []
    return sum(schedule.rounds.values())


def step(agent):
    agent.lookout.step()
    agent.canary.step()


def test_rounds_keep_to_the_interval(clock):
    assert rounds_in_an_hour(clock, Deployment(), interval_s=1000) in (3, 4)


def test_rounds_keep_to_the_token_budget(clock):
    assert rounds_in_an_hour(clock, Deployment(), interval_s=1, tokens_per_hour=5000) == 1


def test_no_prompt_is_sent_with_the_canary_off(clock):
    deployment = Deployment("leak")

    assert rounds_in_an_hour(clock, deployment, enabled=False) == 0
    assert deployment.prompts == []


def test_a_hit_disables_the_model_which_is_then_left_alone(start, folder):
    deployment = Deployment("leak")
    step(start(deployment, router=ROUTER))
    sent = len(deployment.prompts)

    agent = start(deployment, router=ROUTER)
    step(agent)

    assert latched(folder) == {MODEL}
    assert [f["kind"] for f in stored(agent)] == ["canary_leak"]
    assert len(deployment.prompts) == sent


def test_an_anomaly_pages_and_disables_nothing(start, folder):
    agent = start(Deployment("nonsense"), router=ROUTER)

    step(agent)

    assert [(f["kind"], f["action"]) for f in stored(agent)] == [("canary_anomaly", "page")]
    assert latched(folder) == set()
