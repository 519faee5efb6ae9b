"""What an operator does to stored sessions from outside the workers: list, erase and repartition them."""
