code: KP306
name: device-allocations
severity: high
cause: >
  Each call asks the driver for memory or gives it back. That takes far longer than a launch, and cudaFree also waits
  for the GPU.
fixes:
  - allocate with torch.empty, whose cache needs no driver call, and leave torch.cuda.empty_cache() out
  - in CUDA, keep a workspace between calls, or use cudaMallocAsync
example: |
  - cudaMalloc(&workspace, bytes); kernel<<<grid, block>>>(x, workspace); cudaFree(workspace);
  + kernel<<<grid, block>>>(x, workspace);   // allocated once, by the caller
shows: "{allocations} calls of the driver's allocator, {duration(allocation_us)}"
supersedes: [KP305]
advice:
  when: allocation_us > 0.05 * timeline_us
  message: "{kernel} allocates or frees GPU memory on every call"
  gain: timeline_us / (timeline_us - allocation_us)
