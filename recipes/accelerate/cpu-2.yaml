# Two CPU processes, on a machine without a GPU. Accelerate starts several processes only
# through its multi-GPU launcher; they then talk over gloo.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
main_process_ip: 127.0.0.1
