"""The strategies that train at each site and average the results."""
