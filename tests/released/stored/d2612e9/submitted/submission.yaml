suite: inference
submitter: Example
division: open
benchmark: llama3.1-8b
scenarios: [Offline]
hardware:
  device: words_sut:FirstWords
  sut_option: {lanes: 4}
per_scenario:
  Offline:
    hardware: {batch_size: 4, sut_option: {firmware: "2.10"}}
    techniques: {speculation: example/draft}
model: ../../model
model_name: words-model
dataset: ../../half-finished/rows.json
accuracy_dataset: ../../half-finished/accuracy-rows.json
min_duration: 0
techniques: {quantisation: no, retraining: no, weight_dtype: float32}
bandwidth:
  nics: one of 100 Gb/s
  data_path: The network card writes to the processor's memory.
  evidence: A made-up test measures 94 Gb/s.
system_id: example-system
system:
  status: preview
  system_type: datacenter
  system_name: Example 1
  number_of_nodes: 1
  host_processor_model_name: Example processor
  host_processors_per_node: 2
  host_processor_core_count: 16
  host_memory_capacity: 512 GB
  host_memory_configuration: 16 x 32 GB DDR5-4800
  host_storage_capacity: 2 TB
  host_storage_type: NVMe SSD
  host_networking: 100 Gb Ethernet
  host_network_card_count: 3
  host_networking_topology: Ethernet on a switch
  accelerators_per_node: 1
  accelerator_model_name: Example card
  accelerator_memory_capacity: 96 GB
  accelerator_memory_configuration: HBM3
  accelerator_host_interconnect: PCIe Gen5 x16
  accelerator_interconnect: Example link
  cooling: air
  framework: Example runtime 1
  operating_system: Example Linux 2
  other_software_stack: Example driver 3
  system_type_detail: on premises
  host_processor_frequency: 3 GHz
  host_processor_caches: 64 MB
  host_processor_interconnect: Example fabric
  accelerator_frequency: 2 GHz
  accelerator_interconnect_topology: a ring
  accelerator_on-chip_memories: 48 MB
  hw_notes: The hardware is made up.
  sw_notes: So is the software.
