"""SR content as other tools write it, which highdicom's strict types would not build."""

from agent.dicom.results.content import make_dataset

CONTAINS = "CONTAINS"


def make_item(kind, name, relation, children=(), **values):
    concept = name and make_dataset(
        CodeValue=name.value,
        CodingSchemeDesignator=name.scheme_designator,
        CodeMeaning=name.meaning,
    )
    return make_dataset(
        RelationshipType=relation,
        ValueType=kind,
        ConceptNameCodeSequence=concept and [concept],
        ContentSequence=list(children) or None,
        **values,
    )


def make_container(name, children, relation=CONTAINS):
    return make_item("CONTAINER", name, relation, children, ContinuityOfContent="SEPARATE")
