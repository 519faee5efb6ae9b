global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: ctxstream
    # Compose answers a service's name with the address of every replica.
    dns_sd_configs:
      - names: [process, summarize, gateway]
        type: A
        port: 8080
        refresh_interval: 10s
