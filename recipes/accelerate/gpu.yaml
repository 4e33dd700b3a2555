compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_processes: 1
gpu_ids: "0"
