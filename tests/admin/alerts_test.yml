rule_files: [../../deploy/monitoring/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="kvcached", instance="well"}', values: 1x40}
      - {series: 'cgn_kvcached_engines{instance="well"}', values: 0x20 1x20}
      - {series: 'vllm:kvcached_connected{instance="well", process="scheduler"}', values: 1x32 0x3 1x4}
      - {series: 'cgn_kvcached_checksum_failures_total{instance="well"}', values: 3x40}
      - {series: 'cgn_kvcached_ssd_failures_total{instance="well", operation="write"}', values: 3x40}
      - {series: 'cgn_kvcached_put_bytes_total{instance="well"}', values: 0+100x40}
      - {series: 'cgn_kvcached_lost_bytes_total{instance="well", cause="ssd_full"}', values: 0+100x40}
      - {series: 'cgn_kvcached_lost_bytes_total{instance="well", cause="ssd_too_slow"}', values: 0+2x40}
      - {series: 'cgn_kvcached_lost_bytes_total{instance="well", cause="ssd_failed"}', values: 0x30 900x10}
      - {series: 'cgn_kvcached_capacity_bytes{instance="well", tier="ram"}', values: 100x40}
      - {series: 'cgn_kvcached_pinned_bytes{instance="well"}', values: 30x40}
      - {series: 'cgn_kvcached_peers{instance="well", state="silent"}', values: 0x40}
      - {series: 'cgn_kvcached_ssd_state{instance="well", state="out_of_service"}', values: 0x40}
      - {series: 'cgn_kvcached_ssd_state{instance="well", state="ok"}', values: 1x40}
      - {series: 'cgn_kvcached_ssd_outages_total{instance="well"}', values: 0x20 1x20}
      - {series: 'cgn_kvcached_index_failed{instance="well"}', values: 0x40}

      - {series: 'up{job="kvcached", instance="ill"}', values: 0x40}
      - {series: 'cgn_kvcached_engines{instance="ill"}', values: 0x40}
      - {series: 'vllm:kvcached_connected{instance="ill", process="scheduler"}', values: 1x40}
      - {series: 'vllm:kvcached_connected{instance="ill", process="rank 0"}', values: 0x40}
      - {series: 'cgn_kvcached_ssd_state{instance="ill", state="out_of_service"}', values: 1x40}
      - {series: 'cgn_kvcached_ssd_outages_total{instance="ill"}', values: 0+1x40}
      - {series: 'cgn_kvcached_index_failed{instance="ill"}', values: 1x40}
      - {series: 'cgn_kvcached_checksum_failures_total{instance="ill"}', values: 0+1x40}
      - {series: 'cgn_kvcached_ssd_failures_total{instance="ill", operation="write"}', values: 0+1x40}
      - {series: 'cgn_kvcached_put_bytes_total{instance="ill"}', values: 0+100x40}
      - {series: 'cgn_kvcached_lost_bytes_total{instance="ill", cause="ssd_too_slow"}', values: 0+10x40}
      - {series: 'cgn_kvcached_lost_bytes_total{instance="ill", cause="ssd_failed"}', values: 0+2x40}
      - {series: 'cgn_kvcached_capacity_bytes{instance="ill", tier="ram"}', values: 100x40}
      - {series: 'cgn_kvcached_pinned_bytes{instance="ill"}', values: 50x40}
      - {series: 'cgn_kvcached_peers{instance="ill", state="silent"}', values: 1x40}
      - {series: 'cgn_kvcached_fallback{instance="ill", name="threads"}', values: 1x40}
    promql_expr_test:
      - expr: count by (instance) (count by (instance, alertname) (ALERTS{alertstate="firing"}))
        eval_time: 35m
        exp_samples:
          - {labels: '{instance="ill"}', value: 13}
