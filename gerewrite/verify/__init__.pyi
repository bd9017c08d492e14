from .checks import CheckSettings as CheckSettings
from .models.check import Method as Method
from .models.check import check_model as check_model
from .models.check import refuted_by as refuted_by
from .models.relations import Relation as Relation
from .rewrites.rewrite_check import Checker as Checker
from .runtime.evaluation import evaluate as evaluate
from .verdict import Verdict as Verdict
