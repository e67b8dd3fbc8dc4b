"""What each device can do, and what a back end declares."""
