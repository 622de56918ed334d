rule_files:
  - alerts.yml

scrape_configs:
  - job_name: sluicegate
    scheme: https
    authorization:
      credentials_file: read.token
    tls_config:
      server_name: relay.example.com  # the name on the relay's certificate
    static_configs:
      - targets: ["127.0.0.1:8081"]
