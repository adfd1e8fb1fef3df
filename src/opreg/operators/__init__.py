"""The portable ops. Each module here that declares an `@op` is found and registered."""
