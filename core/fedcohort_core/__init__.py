"""What the coordinator and the sites share: the study, the plan, the mathematics, the formats."""

import os

# Flower and gRPC read these on import. A hospital's software calls nobody but its coordinator.
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
# torch's idle threads spin by default, which makes small steps many times slower on a busy machine.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
