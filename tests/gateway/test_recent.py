from kvgrove.gateway.insight.recent import FirstToken, RecentTraffic, traffic_report
from kvgrove.gateway.insight.records import CacheUse, RequestRecord, Timings

NAMES = {"1": "acme", "2": "globex"}


def record(cached, computed, prefill_ms=10.0, output_tokens=1, **miss):
    return RequestRecord(
        id="",
        created=0,
        model="",
        prompt_tokens=cached + computed,
        output_tokens=output_tokens,
        timings=Timings(1.0, 2.0, prefill_ms, 0.0),
        cache=CacheUse(cached, computed, **miss),
    )


def test_it_adds_up_by_tenant_and_by_interval():
    now = [1000.0]
    recent = RecentTraffic(lambda: now[0])
    recent.finished("1", record(90, 10))
    recent.finished("gone", record(0, 100, output_tokens=0))
    now[0] = 1012.0
    recent.finished("1", record(10, 90, 30.0, miss_reason="evicted", lost_tokens=80))
    recent.rejected("2", "quota")
    recent.rejected("", "auth")

    report = traffic_report(recent.window(20), NAMES, None)
    intervals = [(each.start, each.requests) for each in report.intervals]
    assert intervals == [(995, 0), (1000, 2), (1005, 0), (1010, 1)]
    assert report.total.hit_rate == 100 / 300
    assert report.total.first_token == FirstToken(23.0, 13.0, 33.0, 1.0, 2.0, 20.0)
    assert report.total.rejections == {"quota": 1, "auth": 1}
    assert report.tenants.keys() == {"acme", "globex"}
    acme, globex = report.tenants["acme"], report.tenants["globex"]
    assert (acme.hit_rate, acme.lost_tokens) == (0.5, {"evicted": 80})
    assert (globex.hit_rate, globex.first_token, globex.rejections) == (None, None, {"quota": 1})
    assert traffic_report(recent.window(20), NAMES, "1").total == acme


def test_traffic_leaves_the_window():
    now = [1000.0]
    recent = RecentTraffic(lambda: now[0])
    recent.finished("1", record(1, 1))
    counts = []
    for now[0] in (1299.9, 1300.0):
        counts.append(traffic_report(recent.window(300), NAMES, None).total.requests)
    assert counts == [1, 0]
