# Put a reader's token in the file towpath.token beside this one:
#   towpath token create --role reader > towpath.token
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yaml

scrape_configs:
  - job_name: towpath
    authorization:
      credentials_file: towpath.token
    http_sd_configs:
      # With several controllers, repeat this entry for each.
      - url: http://127.0.0.1:7400/v1/sd/prometheus
        refresh_interval: 30s
        authorization:
          type: Bearer  # Prometheus 2.42 has no default for it here.
          credentials_file: towpath.token
