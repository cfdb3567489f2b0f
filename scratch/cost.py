import statistics,tempfile,time,sys
from benchmarks.tuning_cost import *
import os
def main():
  for label,env in (("with the vendor",{}),("own",{"TILECAST_DISABLE":"torch_matmul"})):
    os.environ.update(env)
    runs=[with_empty_caches("tilecast","tune","1024x4096x4096","--device","cuda","--json") for _ in range(2)]
    print(label,[(round(s,2),round(o['compile_s'],2),round(o['measure_s'],2),o['winner']['time_us'],o['winner']['kernel']) for s,o in runs],flush=True)
main()
