# Put a reader's token in the file towpath.token beside this one:
#   towpath token create --role reader > towpath.token
# and the cluster's CA in ca.pem:
#   towpath ca > ca.pem
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yaml

scrape_configs:
  - job_name: towpath
    authorization:
      credentials_file: towpath.token
    tls_config: &tls
      ca_file: ca.pem
      server_name: node.towpath
    http_sd_configs:
      # With several controllers, repeat this entry for each.
      - url: http://127.0.0.1:7400/v1/sd/prometheus
        refresh_interval: 30s
        tls_config: *tls
        authorization:
          type: Bearer  # Prometheus 2.42 has no default for it here.
          credentials_file: towpath.token
