# For any Hopper card: classes that win clearly on an H100, but only with its large shared memory.
# Their settings come from the H100's files.
version: 2
backend: nvidia
architecture: sm_90
ops:
  gather:
    inner_128k: &staged {use: kernel, native_below: 2 MiB}
    outer_16k: *staged
    outer_32k: *staged
    transposed_16k: *staged
    transposed_32k: *staged
    transposed_64k: *staged
    transposed_128k: *staged
  indexing:
    take_lines: {use: kernel}
    put_lines: {use: kernel}
    add_lines: {use: kernel}
