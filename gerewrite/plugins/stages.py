"""GE's 124 dump stages, and which of them have a counterpart here."""

from __future__ import annotations

from typing import NamedTuple

from gerewrite.rewrite.passes import STAGES as HOOK_STAGES

# In GE's order. A `*` marks those on its trustlist, which it dumps by default.
_NAMES = """
GraphPreRunBegin AfterFlowGraphPartition AfterParallelPartitioner PreRunBegin* RunCustomPassBeforeInfershape*
PreRunAfterInitPreparation PreRunAfterHandleSummaryOp PrepareAfterCheckAndUpdateInput
PrepareAfterGraphEquivalentTransformation PrepareAfterProcessOutput PrepareAfterOptimizeAfterGraphNormalization
PrepareAfterInsertAipp PrepareAfterProcessAippNodesDataFormat PreRunAfterNormalizeGraph* PreRunAfterOptimizeGraphInit
OptimizeGraph_TagNoConstFoldingAfter HcclAfterOptimizeGraphPrepare PreRunAfterOptimizeGraphPrepare
PrepareAfterProcessBeforeInfershape AfterFirstInferformat AfterInfershape* PrepareAfterInferFormatAndShape
RunCustomPass_AfterInferShape* AfterSecondInferformat PrepareAfterCtrlFlowPreProcess PrepareAfterGetDynamicOutputShape
PrepareAfterProcessAippStage2 PrepareAfterPrepareOptimize PreRunAfterPrepare* OptimizeQuantGraph_FeGraphFusionAfter
OptimizeOriginalGraph_FeGraphFusionAfter OptimizeOriginalGraph_FeTopoSortingAfter
OptimizeOriginalGraph_DSAFeOpJudgeAfter HcclBeforeOptimizeOriginalGraph HcclAfterOptimizeOriginalGraph
RunCustomPassAfterBuiltinFusionPass* PreRunAfterOptimizeOriginalGraph* PrepareAfterUpdateInputOutputByUserOptions
PrepareAfterUpdateVariableFormats PreRunAfterPrepareRunningFormatRefiner BeforeOptimizeOriginalGraphJudgeInsert
OptimizeOriginalGraph_FeOpDtypeJudgeAfter PreRunAfterRefineRunningPrecision AfterPrecisionRefine
PreRunAfterAfterPrecisionRefine OptimizeOriginalGraph_FeOpFormatJudgeAfter OptimizeOriginalGraph_FeDistHeavyFormatAfter
OptimizeOriginalGraph_FeInsertTransNodeAfter PreRunAfterRefineRunningFormat PreRunAfterSubexpressionMigration
before_SameTransdataBreadthFusionPass after_SameTransdataBreadthFusionPass OptimizeStage1_1 OptimizeStage1_2
PreRunAfterOptimize1 PreRunAfterOptimizeAfterStage1* RunCustomPassAfterOriginGraphOptimize* PreRunAfterInferShape2
BeforeStagePartition AfterStagePartition AfterEnginePlacer Before_DSP After_DSP AfterDynamicShapePartition
MergedComputeGraphAfterCompositeEnginePartition partition0_rank0_inputNodeGraph_AtomicEnginePartitioning
partition0_rank1_new_sub_graph1_AtomicEnginePartitioning partition0_rank2_new_sub_graph110_AtomicEnginePartitioning
OptimizeSubgraphPreProc DNN_VM_RTS_OptimizeSubGraphBefore DNN_VM_RTS_OptimizeSubGraphAfter
AIcoreEngine_OptimizeSubGraphBefore OptimizeSubGraphBefore OptimizeSubGraphAfter
partition0_rank1_new_sub_graph1_lxfusion_input partition0_rank1_new_sub_graph1_after_rebuild
AIcoreEngine_OptimizeSubGraphAfter OptimizeSubgraphPostProc mergedComputeGraph
MergedComputeGraphAfterAtomicEnginePartition PreRunAfterOptimizeSubgraph* OptimizeWholeGraphaicpu_tf_optimizer
OptimizeWholeGraphaicpu_ascend_optimizer OptimizeWholeGraphdvpp_graph_optimizer
OptimizeWholeGraphhccl_alltoallvc_fusion_optimizer OptimizeWholeGraphAIcoreEngine OptimizeWholeGraphDSAEngine
OptimizeWholeGraphhccl_graph_optimizer OptimizeWholeGraphDNN_VM_RTS_GRAPH_OPTIMIZER_STORE
OptimizeWholeGraphDNN_VM_RTS_FFTS_PLUS_GRAPH_OPTIMIZER_STORE OptimizeWholeGraphDNN_VM_HOST_CPU_OPTIMIZER
OptimizeWholeGraphge_local_graph_optimizer OptimizeWholeGraphffts_plus PreRunAfterOptimizeWholeGraph
PreRunAfterOptimize2 PreRunAfterOptimizeGraphBeforeBuild* PreRunAfterOptimizeTensorMove BeforeHandleMemConflict
AfterHandleMemConflict BeforeHandleMemoryLayoutConflict PreRunAfterMemConflictProc
partition0_rank0_inputNodeGraph_SecondPartitioning partition0_rank1_new_sub_graph1_SecondPartitioning
partition0_rank2_new_sub_graph110_SecondPartitioning BeforeUnfoldSubgraphs AfterUnfoldSubgraphs
RunCustomPass_BeforeAssignLogicStream{pass_name}* RunCustomPass_AfterAssignLogicStream{pass_name}* AfterAssignResource
Build* PreRunAfterBuild BeforeAttrsCompress AfterAttrsCompress BeforeAttrsDecompress AfterAttrsDecompress
ComputeGraphBeforeLowering* Before_MultiStream_LoweringFirstLastEventSync ExeGraphBeforeOptimize* AfterZeroCopy AfterCEM
AfterCopyFlowLaunch TrustOutTensorAfter AfterAicpuFuseHostInputs ExecuteGraphAfterSplit*
"""
# The stages that run here, by number: their kind, and their work.
_RUN = {
    1: ("marker", "The graph as it was loaded"),
    4: ("marker", "The graph at the opset and the input shapes that were asked for"),
    5: ("hook", "before_infer_shape"),
    6: ("marker", "Preparation begins"),
    7: ("portable", "Remove Summary nodes"),
    8: ("portable", "Check the inputs, and number those that have no index"),
    10: ("portable", "Choose the outputs"),
    14: ("marker", "The graph is normalised"),
    19: ("portable", "Keep only the taken branch where a condition is constant"),
    20: ("portable", "Spread NCHW and NHWC from the operators that depend on them"),
    21: ("portable", "Infer shapes and dtypes; fold constants and shapes"),
    22: ("portable", "State the inferred types in the descs"),
    23: ("hook", "after_infer_shape"),
    24: ("portable", "Spread formats again"),
    28: ("portable", "Remove no-ops and dead code; merge and fuse operators"),
    29: ("marker", "Preparation is over"),
    36: ("hook", "after_builtin_fusion"),
    38: ("portable", "Give inputs and outputs the dtypes that were asked for"),
    53: ("portable", "Merge equal constants and common subexpressions"),
    54: ("portable", "Cancel Casts, Transposes and Reshapes; fold constants; drop idle control edges"),
    55: ("marker", "The first optimisation is over"),
    57: ("hook", "after_origin_graph_optimize"),
    58: ("portable", "State the inferred types again"),
    95: ("portable", "Fold constants and remove dead code again"),
    96: ("marker", "The graph is final but for copies"),
    97: ("portable", "Remove needless TensorMove nodes"),
    107: ("hook", "after_assign_logic_stream"),
    108: ("hook", "after_assign_logic_stream"),
    110: ("marker", "The result"),
    111: ("marker", "The result again"),
}
# Why the others do not. Those that are not listed are the vendor's.
_LEFT_OUT = {
    ("optional", "For DataFlow, pipeline parallelism or several shape profiles"): (2, 3, 26, 50, 59, 60),
    ("omitted", "Lowers control flow for the device; loops stay as they are written"): (9, 25),
    ("omitted", "Splits the graph into static and dynamic parts"): (62, 63, 64),
    ("omitted", "Inserts copies and places tensors, which depends on the kernels"): (98, 99, 100, 101, 109),
    ("packaging", "Part of writing an .om"): (105, 106, 112, 113, 114, 115),
    ("runtime", "Part of running a dynamic graph"): range(116, 125),
}
_VENDOR = ("vendor", "Needs the vendor's engines")


class Stage(NamedTuple):
    """One row of GE's table. At a hook, `work` is the hook's stage."""

    number: int
    name: str
    trustlisted: bool
    kind: str
    work: str

    @property
    def runs(self) -> bool:
        """Whether `optimize` goes through it."""
        return self.number in _RUN

    @property
    def key(self) -> str:
        """What passes and reports call it."""
        return self.work if self.kind == "hook" else self.name


def _describe(number: int) -> tuple[str, str]:
    return _RUN.get(number) or next((why for why, numbers in _LEFT_OUT.items() if number in numbers), _VENDOR)


TABLE = tuple(
    Stage(number, word.rstrip("*"), word.endswith("*"), *_describe(number))
    for number, word in enumerate(_NAMES.split(), 1)
)
PORTABLE = tuple(stage.name for stage in TABLE if stage.kind == "portable")
# Every stage that can hold passes, in running order.
ORDER = tuple(dict.fromkeys(stage.key for stage in TABLE if stage.kind == "portable" or stage.key in HOOK_STAGES))
