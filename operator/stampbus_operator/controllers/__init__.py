"""The reconcile loops that act on the cluster and the brokers. Their pure logic is in `config` and `planning`."""
