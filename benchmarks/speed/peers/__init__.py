"""What ctxstream is measured against. Each is written as a careful user of that library would write it."""
