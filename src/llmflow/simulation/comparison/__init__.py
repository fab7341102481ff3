"""`simulate`: one workload on one configuration under each policy, and what each organisation got."""
