"""The meter on sizes alone, at round prices: 4 for input, 1 from the cache and 5 into it, in microdollars a token."""

from ctxstream.processors import SessionConfig
from ctxstream.processors.tokens.calibration import Usage
from ctxstream.streams.session.cost import Meter

SETTINGS = SessionConfig(model="m", models={"m": {"input_price": 4, "cache_read_price": 1, "cache_write_price": 5}})
HOUR = 3_600_000


def total(*costs):
    return sum(cost.sent for cost in costs) / 1000, sum(cost.whole for cost in costs) / 1000


def test_a_compaction_costs_more_at_once_and_less_afterwards():
    meter = Meter()
    assert total(meter.request(SETTINGS, 9000, 9000, 0)) == (45_000, 45_000)
    assert total(meter.request(SETTINGS, 4000, 10_000, 1)) == (20_000, 9000 + 5000)
    assert total(meter.request(SETTINGS, 4100, 10_100, 2)) == (4000 + 500, 10_000 + 500)


def test_a_session_that_was_loaded_again_is_not_taken_to_have_lost_its_cache():
    assert total(Meter(4000, at=1).request(SETTINGS, 4100, 10_100, 2)) == (4000 + 500, 10_000 + 500)


def test_a_reported_miss_is_the_whole_historys_too():
    meter = Meter(4000, at=1)
    charged = meter.request(SETTINGS, 4100, 10_100, 2)
    assert total(charged, *meter.usage(Usage(8200, 0, None))) == (5 * 8200, 5 * 20_200)


def test_a_reported_hit_after_a_long_pause_shows_that_the_cache_lasts_longer():
    meter = Meter(4000, at=0)
    charged = meter.request(SETTINGS, 4100, 10_100, HOUR)
    assert total(charged) == (5 * 4100, 5 * 10_100)
    assert total(charged, *meter.usage(Usage(4100, 4000, 100))) == (4000 + 500, 10_000 + 500)
    assert total(meter.request(SETTINGS, 2000, 10_200, 2 * HOUR)) == (5 * 2000, 10_100 + 500)
