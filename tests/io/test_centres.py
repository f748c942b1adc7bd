import numpy as np
import pytest

import napari_nlbayes as nlb


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("index,axis-0,axis-1\n0,2.5,10\n1,30,4.25\n", {}),
        ("index,axis-0,axis-1,axis-2,size\n0,7,2.5,10,1\n1,7,30,4.25,1\n", {}),
        (" ,Area,Mean,X,Y\n1,0,9,10.5,3\n2,0,9,4.75,30.5\n", {}),
        (" \tXM\tYM\n1\t10.5\t3\n2\t4.75\t30.5\n", {}),
        ("11,3.5\n5.25,31\n", {"order": "xy", "origin": 1}),
        ("   2.5000000e+00   1.0000000e+01\n   3.0000000e+01   4.2500000e+00\n", {"order": "yx"}),
        ("\ufeffx;y\r\n10;2,5\r\n;\r\n\r\n4,25;30\r\n", {}),
        ("10;2,5\n4,25;30\n", {"order": "xy"}),
        ('Probe 7, 2026,,\n,,\nX (px),Y (px),note\n10,"2,5",größe\n"4,25",30,\n', {}),
        ("Probe 7\n10,2.5\n4.25,30\n", {"order": "xy"}),
        ("Row, Col\n2.5, 10\n30, 4.25", {}),
        ("x,y\n2.5,10\n30,4.25", {"order": "yx"}),
        ("# x y\n10 2.5\n4.25 30", {}),
    ],
)
def test_the_same_centres_however_they_were_saved(tmp_path, text, options):
    (tmp_path / "c.csv").write_bytes(text.encode())
    centres = nlb.read_centres(tmp_path / "c.csv", **options)
    np.testing.assert_array_equal(centres, [(2.5, 10), (30, 4.25)])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"1,2\n3,4\n", "choose the axis order"),
        (b"1,2,3\n4,5,6\n", "3 columns and no header"),
        (b"x,y\n10,5,2,5\n", "line 2 has more values"),
        (b"x,y\n1,2\n3,\n", "line 3 has ''"),
        (b"x,y\n1,2\nNaN,4\n", "line 3 has 'NaN'"),
        (b"x;y\n1.024;2\n3,5;4\n", "thousands separators"),
        (b"x (um),y (um)\n1,2\n", "in um, and must be in pixels"),
        (b"x,y\n", "no rows"),
        (b"n,x,y\n1,2,3\nTotal,2,3\n", "line 3 is a summary"),
        (b"x,y\n#DIV/0!,2\n3,4\n", "line 2 has '#DIV/0!'"),
        (b"x;y\n1.004,5;2\n3;4\n", "remove the thousands"),
        ("x,y\n1,2\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_an_ambiguous_file_is_refused(tmp_path, content, cause):
    (tmp_path / "c.csv").write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        nlb.read_centres(tmp_path / "c.csv")
