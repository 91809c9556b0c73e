"""The interface that every model has, whether it is built in or the user's own."""
