"""The broker: topology, connections and their recovery, confirmed publishing."""
