from sut.report.html import curve_page as curve_page
