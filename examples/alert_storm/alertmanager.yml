route:
  receiver: sluicegate
  group_wait: 30s
  group_interval: 5m
  repeat_interval: 4h

receivers:
  - name: sluicegate
    webhook_configs:
      - url: http://127.0.0.1:8080/flows/alerts
        http_config:
          authorization:
            credentials_file: alerts.token
