import sys,time,itertools,os,random,faulthandler
from pathlib import Path
from benchmarks.sweep_leading import *
from tilecast.kernels.catalogue import *
from tilecast.kernels.gemm import variant_of
from tilecast.kernels.vendor_family import VENDOR
from tilecast import load_hardware
from concurrent.futures import ThreadPoolExecutor
VENDOR.tolerance=1.0
V=Candidate(VENDOR,())
h=load_hardware('h100')
def new(p): return [c for c in candidates_for(h,variant_of(p)) if c.family in FAMILIES[2:6]]
def sensible(c,p):
    k=c.config; bm,bn,sp=k['block_m'],k['block_n'],k.get('split_k',1)
    tiles=-(-p.m//bm)*-(-p.n//bn); steps=-(-p.k//k['block_k'])
    if sp>1 and (sp>-(-steps//-(-steps//sp)) or tiles*sp>(600 if c.kernel=='triton_skinny' else 300) or steps/sp<(1 if c.kernel=='triton_skinny' else 2)): return False
    if c.kernel=='triton_skinny': return bm<2*p.m+8 and bm*8>=p.m and tiles<2500 and (tiles<400 or bm*2>=p.m)
    if bm>64 and bm>=2*p.m+32: return False
    if tiles>(264 if bm*bn<64*96 else 800) and bm*bn<128*96 and bm<p.m: return False
    return tiles*sp>=24 or bm*bn<=64*64
def main():
    t0=time.time()
    sel=Selector.for_device('cuda',store=False); rt=sel._device().runtime
    tiled=Selector('h100',candidates=[c for c in candidates_for(h,variant_of(Gemm(8,8,8,'bf16'))) if c.kernel=='triton_tiled'])
    shapes=list(itertools.islice(layer_problems(1),400))
    tops={p:[s.candidate for s in tiled.find_top_solutions(p,5)] for p in shapes[:260]}
    p=Gemm(700,1096,8200,'bf16'); allc=new(p)+list({c for v in tops.values() for c in v})
    rt.build(p,allc+[V],to_test=True); print('built',len(allc),time.time()-t0)
    faulthandler.dump_traceback_later(20,exit=True)
    tr=timed(rt,p,allc+[V]); print('ok',len(tr),time.time()-t0)
    good={t.candidate for t in tr}|{V}
    table=SweepTable(Path(os.environ['OUT'])/'explore.csv.gz',[*families_for(h),VENDOR],sel._device().records.provenance)
    t1=time.time(); n=0
    for p in tops:
        faulthandler.dump_traceback_later(20,exit=True)
        if time.time()-t1>float(sys.argv[1]): break
        table.add(p,timed(rt,p,[c for c in new(p) if c in good and sensible(c,p)]+tops[p]+[V])); n+=1
    print('swept',n,time.time()-t0)
    faulthandler.dump_traceback_later(45,exit=True)
    rng=random.Random(0); jobs=[]
    for p in [Gemm(328,520,2120,'fp16','NN',3,0.5,0.25),Gemm(2328,2520,520,'bf16','TN'),Gemm(333,517,2120,'bf16','NT'),Gemm(333,1520,2128,'fp8_e4m3'),Gemm(333,1520,1128,'tf32')]:
        cs=[]
        for f in FAMILIES[2:6]:
            l=[c for c in new(p) if c.family==f and c.config.get('split_k',1)<=2]; cs+=rng.sample(l,min(len(l),12 if f==FAMILIES[5] else 2))
        jobs.append((p,cs+[V]))
    for p,cs in jobs:
        tr=timed(rt,p,cs); print(p,len(tr),'of',len(cs),min(t.time_us for t in tr),tr[-1].id,tr[-1].time_us,round(time.time()-t0))
if __name__=='__main__': main()
