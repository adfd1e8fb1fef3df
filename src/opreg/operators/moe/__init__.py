"""The steps of a mixture of experts, on one device."""
