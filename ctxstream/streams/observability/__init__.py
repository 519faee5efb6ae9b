"""What both workers show of themselves: metrics, health endpoints, structured logs and traces."""
