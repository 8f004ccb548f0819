from hypothesis import given
from hypothesis import strategies as st

from kvwatch.core.findings import MAX_RUNS, PageMap


def covered(pages):
    return {page for first, end in pages.runs for page in range(first, end)}


@given(st.sets(st.integers(0, 99)))
def test_a_map_holds_exactly_the_faulty_pages(faulty):
    assert covered(PageMap.of(100, sorted(faulty))) == faulty


def test_past_the_limit_the_closest_runs_are_joined_and_no_page_is_dropped():
    faulty = [*range(0, 1000, 2), 5000]

    pages = PageMap.of(6000, faulty)

    assert (len(pages.runs), pages.runs[-1]) == (MAX_RUNS, (5000, 5001))
    assert covered(pages) >= set(faulty)
