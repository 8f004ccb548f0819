"""Tells a request's record from an envelope, a wrapper or a line about something else."""

from kvwatch.audit import fields, sglang_text, values
from kvwatch.audit.records import Record
from kvwatch.audit.values import Outcome


def is_repeat(tokens: int, request: Record) -> bool:
    """A count inside `request` is its own again, as in its last attempt."""
    length = request.length
    is_same = not isinstance(length, str) and length.value == tokens
    return is_same and request.outcome is not Outcome.FAILED


def _is_labelled(record: Record) -> bool:
    return any(record.filled(f) for f in (fields.REQUEST_ID, fields.MODEL, fields.TENANT))


def is_request(record: Record) -> bool:
    """As against an envelope, or a line about something else."""
    if record.shape.is_total:
        return False
    if record.shape.has_usage or record.finish_reason or record.first(fields.OUTPUT):
        return True
    statuses = record.all(fields.STATUS)
    if any(map(values.is_http_code, statuses)):
        return True
    has_outcome = any(map(values.verdict, statuses)) or record.outcome is Outcome.FAILED
    is_wrapper = fields.MESSAGE in record.shape.places and not record.filled(fields.MODEL)
    return has_outcome and _is_labelled(record) and not is_wrapper


def is_plain_refusal(record: Record) -> bool:
    """An HTTP error that has no count, and in which no other record is looked for."""
    shape = record.shape
    return (
        not (shape.lists or shape.is_total or fields.MESSAGE in shape.places)
        and record.outcome is Outcome.FAILED
        and values.is_http_code(record.first(fields.STATUS))
        and not any(record.filled(field) for field in (fields.TOKENS, *fields.CACHES))
    )


def has_own_text(record: Record) -> bool:
    """Its `messages` or `content` are a conversation, and not the records of an envelope."""
    return is_request(record) and (record.shape.has_usage or _is_labelled(record))


def is_mention(record: Record, *, is_alone: bool) -> bool:
    """It names a request, and says nothing of its end."""
    shape = record.shape
    ids = record.filled(fields.REQUEST_ID)
    if fields.MESSAGE in shape.places:
        return any(shape.names[at].words & {"request", "req", "rid"} for at in ids)
    labels = (fields.REQUEST_ID, fields.TENANT, fields.MODEL, fields.TIME)
    return sum(bool(record.filled(field)) for field in labels) + bool(is_alone and ids) > 1


def is_aside(record: Record) -> bool:
    """SGLang's own health checks, and its copy of a request that it also logs under its id."""
    request_id = record.first(fields.REQUEST_ID)
    is_start = any(
        str(event).startswith("request.received") for event in record.all(fields.MESSAGE)
    )
    return is_start and (request_id is None or str(request_id).startswith(sglang_text.HEALTH_CHECK))
