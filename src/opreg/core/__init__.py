"""What ops and back ends are written with. Nothing here knows a vendor or an op."""
