"""How the coordinator and the sites talk: methods, requests, the plan and secure sums."""
