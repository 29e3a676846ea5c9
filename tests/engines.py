"""Drive an engine a step at a time, on the test's own thread."""

from itertools import count

from moot import SamplingParams
from moot.core.engine_options import EngineOptions
from moot.core.request import Request
from moot.engine.loader import load_engine

_ids = count()


def open_engine(model, **options):
    """On the CPU, whose results are bit-identical in any batch."""
    defaults = {"device": "cpu", "threads": 1, "kv_cache_tokens": 8192}
    return load_engine(model, EngineOptions.from_keywords(**defaults | options))


def request(prompt, resume=(), group=None, **params):
    return Request(str(next(_ids)), prompt, SamplingParams(**params), resume_token_ids=resume, group=group)


def run(engine, *requests, between_steps=None):
    """Each request's last output."""
    for each in requests:
        engine.add(engine.intake.job(each))
    last = {}
    while engine.has_work:
        last.update((output.request_id, output) for output in engine.step())
        if between_steps:
            between_steps()
    assert engine.stats().pages_in_use == 0
    return [last[each.request_id] for each in requests]
