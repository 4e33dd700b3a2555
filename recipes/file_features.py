"""Measure how well supervised classifiers find the carriers from file-level features."""

import io
import json

import numpy as np
from common import create_parser, open_dataset
from PIL import Image, JpegImagePlugin
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.preprocessing import scale


def extract_features(data):
    image = Image.open(io.BytesIO(data))
    tables = getattr(image, "quantization", {0: [1]})
    return [
        np.log(len(data) / (image.width * image.height)),
        np.log(len(data)),
        *image.size,
        len(image.getbands()),
        np.log(np.mean(tables[0])),
        np.log(np.mean(tables[max(tables)])),
        JpegImagePlugin.get_sampling(image) if image.format == "JPEG" else -1,
        len(image.info),
        data.find(b"\xff\xda"),
    ]


def main():
    parser = create_parser(__doc__, default_dataset=None)
    parser.add_argument("--marked", required=True, help="a marked copy with no withheld rows")
    arguments = parser.parse_args()
    before, after = (
        list(open_dataset(name).open_training_split().read())
        for name in (arguments.dataset, arguments.marked)
    )
    is_carrier = np.array([old.data != new.data for old, new in zip(before, after, strict=True)])
    labels = np.array([row.label for row in after])
    features = np.array([extract_features(row.data) for row in after], float)
    for label in np.unique(labels):  # Center each class.
        features[labels == label] -= features[labels == label].mean(0)
    is_target_class = np.isin(labels, labels[is_carrier])
    models = {
        "logistic": LogisticRegression(),
        "forest": RandomForestClassifier(200, min_samples_leaf=10, random_state=0),
    }
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    result = {"carriers": int(is_carrier.sum())}
    for name, model in models.items():
        scores = cross_val_predict(
            model,
            scale(features[is_target_class]),
            is_carrier[is_target_class],
            cv=folds,
            method="predict_proba",
        )
        result[f"{name}_auc"] = round(roc_auc_score(is_carrier[is_target_class], scores[:, 1]), 3)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
