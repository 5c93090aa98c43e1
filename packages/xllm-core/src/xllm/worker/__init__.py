"""The torch side of the engine: loading, memory sizing, and running steps on one device."""
