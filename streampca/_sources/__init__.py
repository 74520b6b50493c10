"""Open the files that users have, as lazy xarray objects."""
