"""The probability that a nodule is malignant, and its triage class.

`probability.estimate_risk` combines the NLST outcome model (`outcome`), the image model (`model`)
and the patient's risk factors (`brock`). `triage.classify_risk` turns the probability into a class.
`nodule_type` and `characteristics` describe the nodule's appearance.
"""
