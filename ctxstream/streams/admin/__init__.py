"""This package lists, erases and repartitions stored sessions from outside the workers."""
