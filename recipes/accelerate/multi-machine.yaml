# On each machine, pass its --machine_rank and the first one's --main_process_ip.
# The key and the output must be on a file system that all machines share.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 8
main_process_port: 29500
rdzv_backend: static
gpu_ids: all
