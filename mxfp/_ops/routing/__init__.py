"""What each device can do, what a back end is, and which one takes a problem."""
