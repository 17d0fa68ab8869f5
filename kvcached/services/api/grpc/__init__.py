"""gRPC. `host` carries the calls; a service is a set of trio handlers bound with `rpc`."""
