"""A responder's note in a fleet whose state is in a real API server."""

import pytest

from tests.services.test_responders import (  # noqa: F401
    test_a_note_that_reaches_two_nodes_has_one_reply_which_a_second_try_resolves,
)


@pytest.fixture
def store(server):
    server.empty()
    return server
