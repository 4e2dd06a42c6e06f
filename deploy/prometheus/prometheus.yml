# Each replica counts only its own work, so scrape them one by one, not through the proxy.
global:
  scrape_interval: 15s

scrape_configs:
  - job_name: shardserve
    authorization:
      credentials_file: /tmp/token
    dns_sd_configs: # The services of a profile that is not running have no address.
      - names: [shardserve, replica-1, replica-2, from-s3]
        type: A
        port: 8000
    relabel_configs:
      - source_labels: [__meta_dns_name]
        target_label: instance
