"""The processes that hold the engines, and the messages to and from them."""
