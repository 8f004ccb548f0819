import random
import secrets

import pytest


@pytest.fixture(autouse=True)
def _seeded(monkeypatch):
    """The canary draws from the system's randomness, which no test may depend on."""
    random.seed(0)
    chance = random.Random(0)
    monkeypatch.setattr(secrets, "SystemRandom", lambda: chance)
    monkeypatch.setattr(secrets, "choice", chance.choice)
    monkeypatch.setattr(secrets, "randbelow", chance.randrange)
