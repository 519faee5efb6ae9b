"""What both workers show of themselves: metrics, health endpoints and structured logs."""
