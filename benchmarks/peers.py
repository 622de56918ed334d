"""The peers, each set up as its own docs advise, for a limit of `count` an hour or a day."""

import limits
import pyrate_limiter as pyrate
import throttled

LIMITS_WINDOWS = ("moving-window", "fixed-window", "sliding-window-counter")
THROTTLED_WINDOWS = tuple(kind.value for kind in throttled.RateLimiterType)
PYRATE_WINDOWS = ("SlidingWindowLog", "FixedWindow", "GCRA")


def with_limits(window, count, url="memory://"):
    """`hit`, and the item that it takes before the key."""
    limiter = limits.strategies.STRATEGIES[window](limits.storage.storage_from_string(url))
    return limiter.hit, limits.RateLimitItemPerHour(count)


def throttled_py(window, count, url=None, api=throttled, **options):
    # Its memory store evicts keys past MAX_SIZE, which is 1,024 unless it is raised.
    store = api.RedisStore(url) if url else api.MemoryStore(options={"MAX_SIZE": 10**7})
    return api.Throttled(using=window, quota=api.per_hour(count), store=store, **options)


def pyrate_rates(count, daily=False):
    hourly = pyrate.Rate(count, pyrate.Duration.HOUR)
    return [hourly, pyrate.Rate(2 * count, pyrate.Duration.DAY)] if daily else [hourly]


def pyrate_limiter(window, count, daily=False):
    rates = pyrate_rates(count, daily)
    kind = pyrate.StateBucket if window == "GCRA" else pyrate.InMemoryBucket
    return pyrate.Limiter(kind(rates, algorithm=getattr(pyrate, window)()))
