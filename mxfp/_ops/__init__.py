"""What every operation shares: the choice of a back end, and its split over devices."""
