from sluicegate import Throttled


def free_places(throttle):
    permits = [each for each in throttle.take([("", 1)] * 5) if not isinstance(each, Throttled)]
    for permit in permits:
        permit.cancel()
    return len(permits)


def open_reply(throttle, wait=None):
    with throttle._request_permit("", 1, wait) as permit:
        return permit.keep_place()
