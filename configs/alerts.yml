# Prometheus alert rules, for a scrape job named kvgrove. The thresholds are a start: set your own.
groups:
  - name: kvgrove
    rules:
      - alert: KvgroveDown
        expr: up{job="kvgrove"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer, or refuses the scraper's key."
      - alert: KvgroveNoReplicaServes
        expr: kvgrove_replicas{state="serving"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No worker of {{ $labels.instance }} takes requests. See /admin/replicas."
      - alert: KvgroveWorkersRestart
        expr: increase(kvgrove_replica_restarts_total[15m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "Workers of {{ $labels.instance }} keep restarting. The log has the cause."
      - alert: KvgroveRequestsFail
        expr: >-
          sum by (instance) (rate(kvgrove_requests_total{outcome="failed"}[5m]))
          / sum by (instance) (rate(kvgrove_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 1% of the admitted requests of {{ $labels.instance }} fail."
      - alert: KvgroveShedsLoad
        expr: rate(kvgrove_request_rejections_total{cause="queue_full"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The queue of {{ $labels.instance }} is full. Add replicas, or lower quotas."
      - alert: KvgroveFirstTokensAreSlow
        expr: >-
          histogram_quantile(0.95,
          sum by (instance, le) (rate(kvgrove_time_to_first_token_seconds_bucket[10m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One request in 20 waits over 10 s for its first token on {{ $labels.instance }}."
      - alert: KvgrovePoolIsFull
        expr: kvgrove_kv_cache_usage_perc > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Running requests leave {{ $labels.instance }} no room to cache. Enlarge the pool."
      - alert: KvgroveTenantLosesItsCache
        expr: >-
          rate(kvgrove_prefix_cache_hits_total[30m])
          / rate(kvgrove_prefix_cache_queries_total[30m]) < 0.2
          and rate(kvgrove_cache_evicted_tokens_total[30m]) > 0
          and rate(kvgrove_prefix_cache_hits_total[1d])
          / rate(kvgrove_prefix_cache_queries_total[1d]) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.tenant }} is evicted and hits far less than usual. Try a what-if."
      - alert: KvgroveUsageIsNotWritten
        expr: min_over_time(kvgrove_usage_backlog_requests[5m]) > 100
        labels: {severity: critical}
        annotations:
          summary: "Usage piles up in the memory of {{ $labels.instance }}. Check the database."
      - alert: KvgroveDiskTierFails
        expr: >-
          increase(kvgrove_tier_damaged_tokens_total[15m]) > 0
          or increase(kvgrove_tier_dropped_tokens_total[15m]) > 100000
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.tier }} tier of {{ $labels.instance }} is full, slow or damaged."
