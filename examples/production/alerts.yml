# Relays that share a store report the same values, hence "max by (flow)".
groups:
  - name: sluicegate
    rules:
      - alert: SluicegateDown
        expr: up{job="sluicegate"} == 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "The relay at {{ $labels.instance }}, or its store, does not answer."

      - alert: SluicegateDeadMessages
        expr: max by (flow) (sluicegate_messages{state="dead"}) > 0
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.flow }} has {{ $value }} dead messages."
          description: "See why with: sluicegate groups {{ $labels.flow }}"

      # This one also fires where "keep" has erased the dead before Prometheus could count them.
      - alert: SluicegateMessagesDying
        expr: >-
          count by (flow) (increase(sluicegate_finished_total{state="dead"}[15m]) > 0
            or sluicegate_alarm{kind="dead", level="error"})
        labels: {severity: ticket}
        annotations:
          summary: "Messages in {{ $labels.flow }} have died in the last 15 minutes."
          description: "See why with: sluicegate status {{ $labels.flow }}"

      - alert: SluicegateBacklogWillExpire
        expr: max by (flow) (sluicegate_alarm{kind="expiring"})
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "The backlog of {{ $labels.flow }} will not clear before it starts to expire."
          description: "See why it waits with: sluicegate status {{ $labels.flow }}"

      - alert: SluicegateMessagesExpiring
        expr: >-
          max by (flow) (sluicegate_next_expiry_seconds < 3600
            and sluicegate_next_expiry_seconds < sluicegate_oldest_queued_seconds)
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "A message in {{ $labels.flow }} is past half its life, and expires within the hour."
          description: "See why it waits with: sluicegate status {{ $labels.flow }}"

      - alert: SluicegateMessagesExpired
        expr: >-
          count by (flow) (increase(sluicegate_finished_total{state="expired"}[15m]) > 0
            or sluicegate_alarm{kind="expired", level="error"})
        labels: {severity: ticket}
        annotations:
          summary: "Messages in {{ $labels.flow }} have expired."
          description: "Send them after all with: sluicegate replay {{ $labels.flow }} --state expired"

      - alert: SluicegateFlowHeld
        expr: max by (flow, reason) (sluicegate_waiting{reason=~"destination|template|store|no_relay"}) == 1
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.flow }} has a backlog and releases nothing: {{ $labels.reason }}."
          description: "See more with: sluicegate status {{ $labels.flow }}"

      - alert: SluicegateUninstalledBacklog
        expr: >-
          max by (flow) (sluicegate_messages{state=~"queued|scheduled"}) > 0
            and max by (flow) (sluicegate_flow_state{state="uninstalled"}) == 1
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.flow }} is uninstalled, and its messages are left to expire."
          description: "Install it again, or run: sluicegate purge {{ $labels.flow }}"

      - alert: SluicegateQueueNearlyFull
        expr: max by (flow) (sluicegate_queue_fill_ratio) > 0.8
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.flow }} is near max_queue, past which senders get 429."
