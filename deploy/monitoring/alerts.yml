# Prometheus alert rules. The scrape job must be called "kvcached".
groups:
  - name: kvcached
    rules:
      - alert: KvcachedDown
        expr: up{job="kvcached"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "kvcached on {{ $labels.instance }} does not answer, so its engines recompute every prefix."
      - alert: KvcachedNoEngines
        expr: cgn_kvcached_engines == 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "No engine uses kvcached on {{ $labels.instance }}. Check the engines' connector and socket, or do not run it there."
      # From vLLM's own metrics, under any job.
      - alert: KvcachedEngineHasNoDaemon
        expr: min without (process) (vllm:kvcached_connected) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The engine {{ $labels.instance }} cannot reach kvcached, and recomputes every prefix. Run kvcached doctor in its container."
      - alert: KvcachedDamagedBlocks
        expr: increase(cgn_kvcached_checksum_failures_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} caught damaged blocks. None was served; check its disk, memory and network."
      - alert: KvcachedSsdOutOfService
        expr: cgn_kvcached_ssd_state{state="out_of_service"} == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} serves from RAM and peers only, and flush fails. Run kvcached doctor there."
      - alert: KvcachedDriveOutOfService
        expr: cgn_kvcached_ssd_state{state="degraded"} == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has lost a drive, and goes on with its others. Run kvcached doctor there."
      - alert: KvcachedSsdRelapses
        expr: increase(cgn_kvcached_ssd_outages_total[1h]) > 3
        labels: {severity: warning}
        annotations:
          summary: "The SSD of {{ $labels.instance }} keeps going out of service. The log gives each cause."
      - alert: KvcachedIndexFailed
        expr: cgn_kvcached_index_failed == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot rebuild its index, so flush fails. Run kvcached doctor there."
      - alert: KvcachedSsdFailing
        expr: sum without (operation) (increase(cgn_kvcached_ssd_failures_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The SSD of {{ $labels.instance }} keeps failing. It may be full; the log names the cause."
      - alert: KvcachedSpillsLag
        expr: >
          rate(cgn_kvcached_lost_bytes_total{cause="ssd_too_slow"}[5m])
          > ignoring (cause) 0.05 * rate(cgn_kvcached_put_bytes_total[5m])
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} loses over 5% of what is put before its SSD has written it. Use a faster disk, or more of them."
      - alert: KvcachedSsdLosesBlocks
        expr: >
          rate(cgn_kvcached_lost_bytes_total{cause="ssd_failed"}[5m])
          > ignoring (cause) 0.01 * rate(cgn_kvcached_put_bytes_total[5m])
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps losing blocks that its SSD cannot write or read back. Run kvcached doctor there."
      - alert: KvcachedPinsFillRam
        expr: cgn_kvcached_pinned_bytes > ignoring (tier) 0.4 * cgn_kvcached_capacity_bytes{tier="ram"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Clients of {{ $labels.instance }} keep over 40% of RAM pinned. The status page shows which."
      - alert: KvcachedPeersSilent
        expr: cgn_kvcached_peers{state="silent"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach some peers. Run kvcached peers there."
      - alert: KvcachedFallback
        expr: cgn_kvcached_fallback == 1
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} is on the slower path {{ $labels.name }}. Run kvcached doctor there."
